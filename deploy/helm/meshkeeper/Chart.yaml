apiVersion: v2
name: meshkeeper
description: A coordinator that gives PyTorch workers reused, stably named process groups
type: application
version: 0.1.0
appVersion: 0.1.0

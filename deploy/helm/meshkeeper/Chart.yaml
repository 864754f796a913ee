apiVersion: v2
name: meshkeeper
description: A coordinator that gives PyTorch workers reused, stably named process groups
type: application
version: 0.3.0
appVersion: 0.3.0

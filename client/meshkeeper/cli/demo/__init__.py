"""`meshkeeper demo`. The modules that import torch run only in other processes."""

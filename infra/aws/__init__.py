"""The AWS resources, and the two components that connect the Kubernetes objects to them."""

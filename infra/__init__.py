"""The Pulumi program. `aws/stack.py` and `k8s/platform.py` each read as a diagram of a deployment.

config/      The stack's settings and their validation
aws/         The VPC, database, EKS cluster, hosts, load balancer and IAM
k8s/         The platform's Kubernetes objects, and the stack for an existing cluster
images/      The host AMI and the container images
monitoring/  Metrics, alerts, logs and the dashboard on AWS
policy/      The policy pack, which checks the security of every resource
"""

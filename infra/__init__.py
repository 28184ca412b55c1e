"""The Pulumi program. Start with `stack.py`, which reads as a diagram of a deployment.

config/      The stack's settings and their validation
aws/         The VPC, database, EKS cluster, hosts, load balancer and IAM
k8s/         Pods, workloads, namespaces and network policies, with no AWS resources
images/      The host AMI and the container image
monitoring/  Metrics, alerts, logs and the dashboard
policy/      The policy pack, which checks the security of every resource
"""

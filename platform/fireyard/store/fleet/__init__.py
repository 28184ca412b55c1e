"""SQL for hosts, warm pools, rolls and the autoscaler."""

"""What Fireyard is compared with. Each baseline does the minimum for the same job."""

"""What Fireyard is compared with. Each does the least that gets the same job done."""

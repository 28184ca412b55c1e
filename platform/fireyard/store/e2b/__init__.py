"""What only E2B's API keeps."""

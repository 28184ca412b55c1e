"""A worker's part in building templates: making disks, of images and of finished steps."""

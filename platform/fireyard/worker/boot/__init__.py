"""Cold boots, and the boot snapshots from which new sandboxes are restored."""

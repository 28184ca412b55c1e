"""IAM policies for the roles that preview and deploy a stack."""

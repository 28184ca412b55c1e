"""Where secrets rest: sealed in the database, or in AWS Secrets Manager."""

"""What every server component shares: settings, logs, metrics, errors, TLS and HTTP limits."""

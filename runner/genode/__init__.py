"""Collection and paired reports on GenODE's files: each candidate clock against a uniform anchor on the same noise."""

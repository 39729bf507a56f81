"""The processes and actors that run beside a job."""

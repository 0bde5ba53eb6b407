"""What samplers share: noise, schedulers and compilation."""

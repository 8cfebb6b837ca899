"""What passes between the supervisor and the workers."""

"""What lies between a request and the policy: slates, their positions, and costs."""

"""What runs inside an environment. It knows nothing of containers, the network or other stages."""

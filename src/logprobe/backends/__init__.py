"""What a model is made of, what a step asks for, and the back ends that run them."""

"""What people think of the submissions: votes, kept replies and the boards made of them."""

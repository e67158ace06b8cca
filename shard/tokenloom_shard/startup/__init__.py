"""Plans a load, carries it out, divides the memory and warms up."""

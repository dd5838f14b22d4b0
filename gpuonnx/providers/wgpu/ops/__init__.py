"""Built-in operators, a family to a module. Every Kernel that a module holds is registered."""

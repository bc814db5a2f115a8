"""What runs inside a trace: guards, copies, and what keeps aliases whole across them."""

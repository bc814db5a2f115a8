"""What runs inside a trace: guards, copies, write-backs and verification."""

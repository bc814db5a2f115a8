"""What `explain` is made of: the compiled parts of a model, what ran outside them, the verdict, and the text."""

"""cuDNN attention, bound with each tensor's true strides, in place of Thunder's binding."""

"""Strides, needs and the cheapest repair. Nothing here touches a tensor or imports Thunder."""

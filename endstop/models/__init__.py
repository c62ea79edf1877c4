"""One adapter per wire format, and the routing, prices and text protocols around them."""

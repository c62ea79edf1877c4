"""A package, so that the one browser and the one server stop once these tests are over."""

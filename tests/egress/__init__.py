"""A package, so that its platform is taken down when its tests are over."""

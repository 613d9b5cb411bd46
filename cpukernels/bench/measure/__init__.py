"""Racing a case against its peers and the limits of the machine."""

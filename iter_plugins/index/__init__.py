"""Our own index: importing, identity and encoding, over a backend in a folder or on a cluster."""

"""What the library needs of a framework. Only this folder imports one, and only on first use."""

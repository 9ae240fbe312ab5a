"""The process, set up once: the engine, its devices and the frameworks' settings."""

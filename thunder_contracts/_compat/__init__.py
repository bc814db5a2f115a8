"""Every use of a private part of another library, one module for each. An upgrade should break this folder alone."""

//! Reads graphs that tract has typed.

//! Runs rare operators on tract.

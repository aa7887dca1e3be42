mod attention_modes;
mod decoder;
mod files;
mod near_misses;
mod quantize;
mod rules;
mod session;
mod tract;

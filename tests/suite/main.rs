mod attention_modes;
mod files;
mod quantize;
mod rules;
mod session;
mod tract;

//! Plaintext, keys and privileges stay where they belong.

mod leak_guard;
mod networkd;
mod privileges;
mod secrets;

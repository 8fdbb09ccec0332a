//! The threading designs, the placement of threads, and their watchdog.

mod cpu_placement;
mod designs;
mod tun_queues;
mod watchdog;

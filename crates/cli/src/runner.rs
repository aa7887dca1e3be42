fn main() -> std::process::ExitCode {
    qfuse_runner::main(None)
}

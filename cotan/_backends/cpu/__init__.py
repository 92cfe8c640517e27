"""The CPU back end. It writes explicit vector code as LLVM text, and uses LLVM only to select instructions."""

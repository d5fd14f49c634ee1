"""The Soft-RoCE lab: Linux, in QEMU, answers packets that ibwire built. See docs/reference/crafting.md."""

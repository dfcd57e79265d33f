# Its functions are for compiled code only. callers.pxd declares them.

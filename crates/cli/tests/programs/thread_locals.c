/* A preload with more thread-local variables than fit in a thread's usual stack. */

__thread char variables[4 << 20];

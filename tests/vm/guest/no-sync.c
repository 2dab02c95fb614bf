// Preloaded into a server, to show that the power cut test notices missing syncs.
int fsync(int fd) { return 0; }
int fdatasync(int fd) { return 0; }

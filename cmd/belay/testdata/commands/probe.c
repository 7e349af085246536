// probe makes one system call with harmless arguments and prints how it ended, or starts a program in an unusual way.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int report(long result) {
	puts(result < 0 ? strerrorname_np(errno) : "ok");
	return 0;
}

static void *exec_from_thread(void *argv) {
	report(execv(((char **)argv)[0], argv));
	return NULL;
}

#ifdef __x86_64__
static long call32(long number, long a, long b) {
	int result;
	__asm__ volatile("int $0x80" : "=a"(result) : "a"(number), "b"(a), "c"(b), "d"(0L), "S"(0L) : "memory", "r8", "r9", "r10", "r11");
	errno = -result;
	return result;
}

static long exec32(char **argv) {
	unsigned *table = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
	char *text = (char *)(table + 64);
	for (int i = 0; argv[i]; i++) {
		table[i] = (unsigned long)text;
		text = stpcpy(text, argv[i]) + 1;
	}
	return call32(11, table[0], (long)table);
}
#endif

// hold runs a program under a filter that already has the one listener.
static int hold(char **argv) {
	struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
	struct sock_fprog program = {1, &allow};
	int status;
	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
	if (fork() == 0)
		return execvp(argv[0], argv);
	wait(&status);
	return WEXITSTATUS(status);
}

int main(int argc, char **argv) {
	pthread_t thread;
#define IS(name) (argc > 1 && strcmp(argv[1], name) == 0)
	if (IS("ptrace")) return report(syscall(SYS_ptrace, 16, -1, 0, 0));
	if (IS("process_vm_readv")) return report(syscall(SYS_process_vm_readv, getpid(), 0, 0, 0, 0, 0));
	if (IS("mount")) return report(syscall(SYS_mount, 0, 0, 0, 0, 0));
	if (IS("setns")) return report(setns(-1, 0));
	if (IS("unshare")) return report(unshare(CLONE_NEWUSER));
	if (IS("keyctl")) return report(syscall(SYS_keyctl, -1, 0, 0));
	if (IS("personality")) return report(syscall(SYS_personality, 0x400000));
	if (IS("socket")) return report(socket(AF_VSOCK, -1, 0));
	if (IS("ioctl")) return report(ioctl(-1, TIOCSTI, 0));
	if (IS("io_uring_setup")) return report(syscall(SYS_io_uring_setup, 0, 0));
	if (IS("getcpu")) return report(syscall(SYS_getcpu, 0, 0, 0));
	if (IS("fexecve")) return report(fexecve(open(argv[2], O_RDONLY), argv + 2, environ));
	if (IS("thread")) return pthread_create(&thread, NULL, exec_from_thread, argv + 2) || pthread_join(thread, NULL);
	if (IS("call")) return report(syscall(atoi(argv[2]), -1L, -1L, -1L, -1L, -1L, -1L));
	if (IS("hold")) return hold(argv + 2);
#ifdef __x86_64__
	if (IS("getpid32")) return report(call32(20, 0, 0));
	if (IS("call32")) return report(call32(atoi(argv[2]), -1, -1));
	if (IS("ptrace32")) return report(call32(26, 16, -1));
	if (IS("socketcall32")) return report(call32(102, 1, 0));
	if (IS("personality32")) return report(call32(136, 0x400000, 0));
	if (IS("socket32")) return report(call32(359, AF_VSOCK, -1));
	if (IS("ioctl32")) return report(call32(54, -1, TIOCSTI));
	if (IS("exec32")) return report(exec32(argv + 2));
	if (IS("ptracex32")) return report(syscall(0x40000000 | 521, 16, -1, 0, 0));
#endif
	return 2;
}

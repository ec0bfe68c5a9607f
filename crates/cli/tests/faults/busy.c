/* A process that is hard to hold still. Each of its activities counts in a file of its own in /m. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

static void count(const char *path)
{
	int file = open(path, O_RDWR | O_CREAT, 0644);
	long number = 0;

	if (pread(file, &number, sizeof number, 0) < 0 || (number++, pwrite(file, &number, sizeof number, 0)) < 0)
		_exit(1);
	close(file);
	usleep(500);
}

static void *count_once(void *path)
{
	count(path);
	return NULL;
}

static void *keep_busy(void *path)
{
	for (;;) {
		pthread_t thread;
		pid_t child;

		if (!strcmp(path, "/m/threads")) {
			pthread_create(&thread, NULL, count_once, path);
			pthread_join(thread, NULL);
			continue;
		}
		if (!strcmp(path, "/m/vforks"))
			child = vfork();
		else
			child = fork();
		if (child == 0) {
			count(path);
			_exit(0);
		}
		waitpid(child, NULL, 0);
	}
}

int main(int length, char **words)
{
	pthread_t thread;

	if (!strcmp(words[1], "traced")) {
		if (fork() == 0) {
			ptrace(PTRACE_TRACEME, 0, NULL, NULL);
			count("/m/traced");
		}
		pause();
	}
	for (int index = 1; index < length; index++)
		pthread_create(&thread, NULL, keep_busy, words[index]);
	/* The leader is a zombie from here on. */
	pthread_exit(NULL);
}

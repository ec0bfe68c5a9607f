/* Counts both in a mapped file and in its own memory. The file's second word says how often the two disagreed. */
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

int main(void) {
    int fd = open("/dev/shm/counter", O_RDWR | O_CREAT, 0644);
    if (fd < 0 || ftruncate(fd, 16) < 0)
        return 1;
    volatile uint64_t *words = mmap(0, 16, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (words == MAP_FAILED)
        return 1;
    for (uint64_t count = 0;; usleep(1000)) {
        words[1] += words[0] != count;
        words[0] = ++count;
    }
}

// The only thread waits in the system call that the argument selects, so a tracer must use it for remote calls. The
// call must return only when a helper process ends it, with its complete result and an unchanged signal mask.
// With a second argument the helper also ends the call between rounds: "waking" from the start, and
// "waking_after_round" once a round has run.
// build: gcc -O2 -o $OUT $SRC
#include "hazard.h"
#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <linux/io_uring.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { DAY = 86400, SLEEP_NS = 300000000, LARGE = 1 << 20, HALF = 4, MESSAGES = 1000 };
enum { WAKE_INTERVAL_US = 30000, BUSY_NS = 20000000, IDLE_WAIT_COUNT = 10 };

static struct {
    _Atomic int word, at_end, waits, is_in_round;
} *shared;
static const char *kind, *mode = "";
static int is_waking;
static int sockets[2], datagrams[2], pipe_ends[2], epoll, file;
static aio_context_t aio;
static sigset_t wake_signal, nothing;
static volatile int signalled;
static char buffer[LARGE];

#define IS(name) (!strcmp(kind, name))

static int never_sleeps(void) { return IS("getrandom") || strstr(kind, "zeroes") || IS("copy_file_range"); }

static void on_signal(int number, siginfo_t *info, void *context) { signalled++; }

static void expect(long got, long expected) {
    if (got != expected) fail("%s returned %ld, not %ld; errno %d", kind, got, expected, got < 0 ? errno : 0);
}

// Calls that wait for the socket to become readable.
static long wait_until_readable(void) {
    struct timespec day = {DAY, 0};
    struct pollfd input = {sockets[0], POLLIN, 0};
    struct epoll_event event;
    fd_set set;
    FD_ZERO(&set);
    FD_SET(sockets[0], &set);
    if (IS("epoll_wait")) return epoll_wait(epoll, &event, 1, DAY * 1000);
    if (IS("epoll_pwait")) return epoll_pwait(epoll, &event, 1, -1, &nothing);
    if (IS("poll")) return poll(&input, 1, DAY * 1000);
    static const struct timespec read_only_day = {DAY};
    if (IS("ppoll_read_only_timeout")) return syscall(SYS_ppoll, &input, 1, &read_only_day, NULL, 8);
    if (IS("ppoll")) return ppoll(&input, 1, &day, &nothing);
    if (IS("select")) return select(sockets[0] + 1, &set, NULL, NULL, &(struct timeval){DAY, 0});
    if (IS("pselect")) return pselect(sockets[0] + 1, &set, NULL, NULL, &day, &nothing);
    if (IS("recv")) return recv(sockets[0], buffer, 1, MSG_PEEK);
    if (!IS("io_getevents")) fail("unknown kind of wait");
    struct iocb request = {.aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = sockets[0], .aio_buf = POLLIN};
    struct io_event done;
    expect(syscall(SYS_io_submit, aio, 1, &(struct iocb *){&request}), 1);
    return syscall(SYS_io_getevents, aio, 1, 1, &done, &day);
}

static struct mmsghdr *messages(void) {
    static struct iovec pieces[MESSAGES];
    static struct mmsghdr all[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        pieces[i] = (struct iovec){buffer + i, 1};
        all[i] = (struct mmsghdr){{.msg_iov = &pieces[i], .msg_iovlen = 1}};
    }
    return all;
}

// One of two requests completes immediately, and the other when the socket becomes readable.
static void wait_for_two_events(void) {
    struct iocb ready = {.aio_data = 1, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = sockets[0], .aio_buf = POLLOUT};
    struct iocb later = {.aio_data = 2, .aio_lio_opcode = IOCB_CMD_POLL, .aio_fildes = sockets[0], .aio_buf = POLLIN};
    struct io_event done[2];
    expect(syscall(SYS_io_submit, aio, 2, (struct iocb *[]){&ready, &later}), 2);
    expect(syscall(SYS_io_getevents, aio, 2, 2, done, NULL), 2);
    CHECK(done[0].data == 1 && done[1].data == 2 && read(sockets[0], done, 1) == 1);
}

// Submits a request that completes when the socket becomes readable, and waits for it. "io_uring" does both in one
// call, and "io_uring_wait" in two.
static void submit_and_wait(void) {
    static struct io_uring_params parameters;
    static struct io_uring_sqe *request;
    static char *rings;
    static int ring;
    if (!rings) {
        CHECK((ring = syscall(SYS_io_uring_setup, 1, &parameters)) >= 0);
        rings = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
        request = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    }
    _Atomic unsigned *head = (void *)(rings + parameters.cq_off.head), *tail = (void *)(rings + parameters.cq_off.tail);
    *request = (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = sockets[0], .poll_events = POLLIN};
    ++*(_Atomic unsigned *)(rings + parameters.sq_off.tail);
    int submit_count = IS("io_uring");
    if (!submit_count) expect(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0), 1);
    expect(syscall(SYS_io_uring_enter, ring, submit_count, 1, IORING_ENTER_GETEVENTS, NULL, 0), submit_count);
    expect(*tail - (*head)++, 1);
    CHECK(read(sockets[0], &(char){0}, 1) == 1);
}

// No tracer can complete this read. After IDLE_WAIT_COUNT of them, the thread uses the CPU in between.
static void read_to_low_water_mark(void) {
    CHECK(!setsockopt(sockets[0], SOL_SOCKET, SO_RCVLOWAT, &(int){2 * HALF}, sizeof(int)));
    CHECK(write(sockets[1], buffer, HALF) == HALF);
    expect(read(sockets[0], buffer, 2 * HALF), 2 * HALF);
    for (long end = now_ns() + BUSY_NS; shared->waits > IDLE_WAIT_COUNT && now_ns() < end;) {}
}

// These never block, but return a short count at any stop. The process is nearly always in one.
static void transfer_until_woken(void) {
    static char bytes[16 * LARGE];
    struct iovec pieces[] = {{bytes, LARGE}, {bytes + LARGE, sizeof bytes - LARGE}};
    int zero = open("/dev/zero", O_RDONLY), source = memfd_create("source", 0), copy = memfd_create("copy", 0);
    CHECK(!ftruncate(source, sizeof bytes));
    while (!shared->word) {
        off_t source_offset = 0, copy_offset = 0;
        if (IS("getrandom")) expect(getrandom(bytes, sizeof bytes, 0), sizeof bytes);
        else if (IS("read_zeroes")) expect(read(zero, bytes, sizeof bytes), sizeof bytes);
        else if (IS("preadv2_zeroes")) expect(preadv2(zero, pieces, 2, -1, 0), sizeof bytes);
        else {
            expect(copy_file_range(source, &source_offset, copy, &copy_offset, 2 * sizeof bytes, 0), sizeof bytes);
            CHECK(source_offset == sizeof bytes && copy_offset == sizeof bytes);
        }
    }
    shared->word--;
    CHECK(!close(zero) && !close(source) && !close(copy));
}

static void block(void) {
    struct timespec day = {DAY, 0};
    if (IS("sigsuspend")) {
        CHECK(sigsuspend(&nothing) == -1);
        expect(signalled--, 1);
    } else if (IS("sigtimedwait")) {
        expect(sigtimedwait(&wake_signal, NULL, &day), SIGUSR1);
    } else if (IS("futex")) {
        long result = syscall(SYS_futex, &shared->word, FUTEX_WAIT, 0, &day);
        if (result == 0 || errno != EAGAIN) expect(result, 0);
        expect(shared->word--, 1);
    } else if (IS("nanosleep")) {
        for (; !shared->word;) {
            long start = now_ns();
            expect(nanosleep(&(struct timespec){0, SLEEP_NS}, NULL), 0);
            if (now_ns() - start < SLEEP_NS) fail("nanosleep returned early");
        }
        shared->word--;
    } else if (IS("write")) {
        expect(write(pipe_ends[1], buffer, LARGE), LARGE);
    } else if (IS("writev")) {
        expect(writev(pipe_ends[1], (struct iovec[]){{buffer, HALF}, {buffer + HALF, LARGE - HALF}}, 2), LARGE);
    } else if (IS("pwritev2")) {
        expect(pwritev2(pipe_ends[1], (struct iovec[]){{buffer, HALF}, {buffer + HALF, LARGE - HALF}}, 2, -1, 0), LARGE);
    } else if (strstr(kind, "io_uring")) {
        submit_and_wait();
    } else if (IS("low_water_mark")) {
        read_to_low_water_mark();
    } else if (IS("send")) {
        expect(send(sockets[0], buffer, LARGE, 0), LARGE);
    } else if (IS("recv_waitall")) {
        CHECK(write(sockets[1], buffer, HALF) == HALF);
        expect(recv(sockets[0], buffer, 2 * HALF, MSG_WAITALL), 2 * HALF);
    } else if (IS("recvmsg_waitall")) {
        char text[] = "........";
        CHECK(write(sockets[1], "some", HALF) == HALF);
        struct msghdr message = {.msg_iov = (struct iovec[]){{text, 1}, {text + 1, 5}, {text + 6, 2}}, .msg_iovlen = 3};
        expect(recvmsg(sockets[0], &message, MSG_WAITALL), 2 * HALF);
        CHECK(!memcmp(text, "some", HALF) && !memcmp(text + HALF, buffer, HALF));
    } else if (IS("sendfile")) {
        off_t offset = 0;
        expect(sendfile(sockets[0], file, &offset, LARGE), LARGE);
        expect(offset, LARGE);
    } else if (IS("splice")) {
        CHECK(fcntl(pipe_ends[1], F_SETPIPE_SZ, LARGE) == LARGE && write(pipe_ends[1], buffer, LARGE) == LARGE);
        expect(splice(pipe_ends[0], NULL, sockets[0], NULL, 2 * LARGE, 0), LARGE);
    } else if (IS("sendmmsg")) {
        expect(sendmmsg(datagrams[0], messages(), MESSAGES, 0), MESSAGES);
    } else if (IS("recvmmsg")) {
        struct mmsghdr *received = messages();
        CHECK(write(datagrams[1], buffer, 1) == 1);
        expect(recvmmsg(datagrams[0], received, 2, 0, NULL), 2);
        CHECK(received[0].msg_len == 1 && received[1].msg_len == 1);
    } else if (IS("two_events")) {
        wait_for_two_events();
    } else if (never_sleeps()) {
        transfer_until_woken();
    } else {
        expect(wait_until_readable(), 1);
        CHECK(read(sockets[0], buffer, 1) == 1);
    }
    sigset_t blocked;
    CHECK(!sigprocmask(SIG_BLOCK, NULL, &blocked));
    CHECK(sigismember(&blocked, SIGUSR1) && !sigismember(&blocked, SIGTERM));
}

static void drain(int fd) {
    static char received[LARGE];
    for (long got = 0, more; got < LARGE; got += more) CHECK((more = read(fd, received + got, LARGE - got)) > 0);
    CHECK(!memcmp(received, buffer, LARGE));
}

static void drain_messages(void) {
    char byte;
    for (int i = 0; i < MESSAGES; i++) CHECK(read(datagrams[1], &byte, 1) == 1 && byte == buffer[i]);
}

static void wake(pid_t waiter) {
    if (IS("sigsuspend") || IS("sigtimedwait")) kill(waiter, SIGUSR1);
    else if (IS("nanosleep") || never_sleeps()) shared->word++;
    else if (IS("futex"))
        syscall(SYS_futex, &shared->word, FUTEX_WAKE_OP, 1, 0L, &shared->word,
                FUTEX_OP(FUTEX_OP_SET, 1, FUTEX_OP_CMP_EQ, 2));
    else if (strstr(kind, "write")) drain(pipe_ends[0]);
    else if (IS("send") || IS("sendfile") || IS("splice")) drain(sockets[1]);
    else if (IS("sendmmsg")) drain_messages();
    else if (IS("recvmmsg")) CHECK(write(datagrams[1], buffer + 1, 1) == 1);
    else CHECK(write(sockets[1], buffer, strstr(kind, "waitall") || IS("low_water_mark") ? HALF : 1) > 0);
}

// The helper implements the protocol, and replies only when the waiter is blocked again.
static void wait_until_blocked(int waits) {
    WAIT_UNTIL(shared->waits > waits);
    if (!never_sleeps()) wait_for_state(getppid(), 'S');
}

static void end_wait(void) {
    int waits = shared->waits;
    if (IS("low_water_mark")) usleep(WAKE_INTERVAL_US);
    wake(getppid());
    wait_until_blocked(waits);
}

static void run_round(void) {
    shared->is_in_round = 1;
    end_wait();
    shared->is_in_round = 0;
    is_waking = *mode != 0;
}

static void wait_between_rounds(void) {
    if (!poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, WAKE_INTERVAL_US / 1000) && is_waking) end_wait();
}

int main(int argc, char **argv) {
    CHECK(argc >= 2);
    kind = argv[1];
    if (argc > 2) mode = argv[2];
    is_waking = !strcmp(mode, "waking");
    shared = map_shared_memory(sizeof *shared);
    for (int i = 0; i < LARGE; i++) buffer[i] = i % 251;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && !pipe(pipe_ends));
    CHECK(!setsockopt(sockets[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){DAY, 0}, sizeof(struct timeval)));
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, datagrams));
    CHECK(write(file = memfd_create("file", 0), buffer, LARGE) == LARGE);
    epoll = epoll_create1(0);
    CHECK(!epoll_ctl(epoll, EPOLL_CTL_ADD, sockets[0], &(struct epoll_event){.events = EPOLLIN}));
    if (IS("io_getevents") || IS("two_events")) CHECK(!syscall(SYS_io_setup, 2, &aio));
    sigaddset(&wake_signal, SIGUSR1);
    sigprocmask(SIG_BLOCK, &wake_signal, NULL);
    handle_signal(SIGUSR1, on_signal, 0);
    pid_t helper = fork();
    if (!helper) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        wait_until_blocked(0);
        serve_busy(run_round, wait_between_rounds);
        shared->at_end = 1;
        wake(getppid());
        _exit(0);
    }
    for (shared->waits++; block(), !shared->at_end; shared->waits++) {
        if (shared->is_in_round) run_plain_round();
        fflush(stdout);
    }
    wait_for_child(helper);
}

// The JVM walks its own stacks to collect garbage and to throw, and handles the faults of its generated code.
// build: javac -d . $SRC && printf '#!/bin/sh\nexec java -Xmx64m -XX:-UsePerfData -cp "%s" Garbage\n' "$PWD" > $OUT && chmod +x $OUT
import java.io.BufferedReader;
import java.io.InputStreamReader;

public class Garbage {
    record Node(int value, Node next) {}

    static void check(boolean ok, String reason) {
        if (!ok) {
            System.out.println("FAIL " + reason);
            Runtime.getRuntime().halt(1);
        }
    }

    static int sumPastTheEnd(Node list, int[] sum) {
        for (;; list = list.next) sum[0] += list.value;
    }

    static int overflow(int depth) {
        return overflow(depth + 1) + 1;
    }

    static void work() {
        for (int i = 0; i < 200; i++) {
            Node list = null;
            for (int value = 1; value <= 1000; value++) list = new Node(value, list);
            int[] sum = {0};
            try {
                sumPastTheEnd(list, sum);
            } catch (NullPointerException expected) {
                check(sum[0] == 500500, "wrong sum");
            }
        }
        try {
            overflow(0);
        } catch (StackOverflowError error) {
            check(error.getStackTrace()[0].getMethodName().equals("overflow"), "wrong stack trace");
        }
    }

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> check(false, error.toString()));
        Thread background = new Thread(() -> {
            for (;; java.util.concurrent.locks.LockSupport.parkNanos(20_000_000)) work();
        });
        background.setDaemon(true);
        background.start();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        System.out.println("ready");
        while (input.readLine() != null) {
            long start = System.nanoTime();
            for (int i = 0; i < 3; i++) {
                work();
                System.gc();
            }
            System.out.println("done " + (System.nanoTime() - start));
        }
    }
}

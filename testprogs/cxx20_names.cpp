// Functions whose mangled names use the additions of C++20. It is only listed, never run.
// build: g++ -std=c++20 -O0 -o $OUT $SRC
// build: clang++-19 -std=c++20 -O0 -o $OUT $SRC
namespace geo {

template <typename T>
concept Number = requires(T value) { value + value; };
template <typename T, typename U>
concept Wider = sizeof(T) > sizeof(U);
struct Point {
    int x, y;
    int operator<=>(const Point &other) const { return x - other.x; }
    int operator co_await() const { return x; }
};
template <typename T> struct Box {
    template <Number U> Box(U first, const char (&)[3]) : value(first) {}
    T get() const requires Number<T> { return value; }
    friend int peek(Box box) requires Number<T> { return box.value; }
    T value;
};

template <Number T> T twice(T value) { return value + value; }
template <Wider<char> T> T widen(T value) { return value; }
int abbreviated(Number auto value) { return value; }
template <typename T> requires(Number<T> && sizeof(T) > 1) T with_clause(T value) { return value; }
template <typename T> T with_requirements(T value) requires requires(T other) {
    typename Box<T>;
    { other * value } noexcept -> Number;
    requires Number<T>;
} { return value; }
template <Number... T> auto sum(T... values) -> decltype((values + ...)) { return (values + ...); }
template <Point P> int with_class_argument() { return P.x; }
template <auto V> int with_auto_argument() { return V; }
template <template <Number> class C> int with_template_argument() { return 0; }
int with_utf8(char8_t unit) { return unit; }
int with_lambda() { return []<Number T>(T first, auto second) { return first + second; }(1, 2L); }

} // namespace geo

int main() {
    using namespace geo;
    Box<int> box(1L, "ab");
    Point point{1, 2};
    return twice(1L) + widen(1) + abbreviated(1) + with_clause(1) + with_requirements(1) + sum(1, 2L) +
           with_class_argument<Point{1, 2}>() + with_auto_argument<'a'>() + with_template_argument<Box>() +
           with_utf8(u8'a') + with_lambda() + box.get() + peek(box) + (point <=> point) + point.operator co_await();
}

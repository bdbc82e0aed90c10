// D passes most types as C does, but a struct with a destructor by address.
import gcc.attributes;
struct Pair { int left; double right; }
struct Owner { long id; ~this() { sink = id; } }
__gshared long sink;
@noipa int t_scalars(int count, double ratio, bool is_last) { sink = count + cast(long) ratio + is_last; return -1; }
@noipa Pair t_structs(Pair pair, ref long total, string text) { sink = total + text.length + text[0]; return pair; }
@noipa Owner t_owner(Owner owner, long last) { return Owner(owner.id + last); }
@noipa Owner t_create() { return Owner(4); }
@noipa real t_real(real wide) { return wide / 2; }
void main() { long total = 9; t_scalars(7, 2.5, true); t_structs(Pair(1, 0.5), total, "text"); t_owner(Owner(5), 6); t_create(); t_real(5); }

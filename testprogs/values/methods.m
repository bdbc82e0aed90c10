// An Objective-C method has the hidden parameters `self` and `_cmd`.
typedef struct { double width, height; } Size;

__attribute__((objc_root_class))
@interface Shape { Class isa; }
@end

@implementation Shape
+ (Size)t_scale:(Size)size by:(int)factor { return (Size){size.width * factor, size.height * factor}; }
@end

int main(void) { return [Shape t_scale:(Size){1.5, 2.5} by:2].width != 3; }
